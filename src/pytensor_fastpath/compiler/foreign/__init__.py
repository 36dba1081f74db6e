"""Foreign nodes: those that the compiler does not translate, and that stock code runs."""
