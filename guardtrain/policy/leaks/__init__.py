"""The decisions about a growth: when it is diagnosed, and when it is called a leak."""
