"""Memory, files and seeding, and the one module that touches torch's private names."""
