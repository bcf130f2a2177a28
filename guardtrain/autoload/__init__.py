"""Switching the guard on with the variable GUARDTRAIN, in a script that does not mention it."""
