"""The intermediate representations: tensors, and the expressions and statements of loops."""
