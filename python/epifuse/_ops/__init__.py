"""The operators: for each a description, and the function for arrays that runs it."""
