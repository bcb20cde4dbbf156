"""Does the gate notice a slip? Its properties against mutants of the mathematical modules."""
