"""`auto_plan`: record one pass, join the factors that the rules tie together, and cut the classes that pay."""
