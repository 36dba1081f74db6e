"""The Ops that several families emit."""
