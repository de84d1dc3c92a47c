"""How clients learn together, one file for each algorithm."""
