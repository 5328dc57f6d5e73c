"""The benchmark behind `backburn bench`: a registry of cases, a runner that times them, and reports of the results."""
