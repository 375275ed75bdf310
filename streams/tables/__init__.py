"""Windows as rows of numbers, and the tools for arrays that both stages use."""
