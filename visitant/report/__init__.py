"""Plots and HTML reports. The names in the stub implement `plotting.PlotBackend`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
