"""What goes: `policies` says what each row is worth, and `selection` finds the least. `pins` are exempt, `expiry` adds
times to live, and `ghosts` remembers who went.
"""
