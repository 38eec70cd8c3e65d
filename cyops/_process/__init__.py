"""The switch for a whole process, its profile and its command.

The command runs before a user's script, so this folder imports NumPy and the kernels only late.
"""
