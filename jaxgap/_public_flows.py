from jaxgap._learning.fit import fit_path
from jaxgap._learning.standard_errors import standard_errors
from jaxgap._transport.tables import Coupling, Flows
from jaxgap._transport.transport import Transport, transport

__all__ = ["Coupling", "Flows", "Transport", "fit_path", "standard_errors", "transport"]
