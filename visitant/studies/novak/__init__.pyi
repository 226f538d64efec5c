from .candidates import CANDIDATES as CANDIDATES
from .count import COUNT as COUNT
from .parameters import PARAMETERS as PARAMETERS
from .real_logs import JOURNEY as JOURNEY
from .real_logs import RETAIL as RETAIL
from .recovery import RECOVERY as RECOVERY
