"""The experiments of the ns-HMC paper (Fakhfakh, Chaari and others, 2022)."""
