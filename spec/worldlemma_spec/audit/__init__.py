"""The claims of the auditing paper."""

TITLE = (
    "A Practical Auditing Framework for World Models: Geometry, Equivariance, and Identifiability"
)
CHAPTERS = (
    "value",
    "stability",
    "geometry",
    "probes",
    "identifiability",
    "dependence",
    "gronwall",
    "equivariance",
    "calibration",
    "significance",
)
