"""The C interface, as Python sees it."""

import os

# A wheel has the compiled module `catcher` in this folder, and a build tree has it by the library.
if _library := os.environ.get("STEPKEEP_LIBRARY"):
    __path__.append(os.path.join(os.path.dirname(_library), "python"))
