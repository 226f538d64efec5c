"""Who made the anonymous visits, and which marketing led to the conversions."""

import lazy_loader

from visitant import plotting, report

plotting.register_backend(report)

# The names in the stub load on first use, so importing the package loads no heavy library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
