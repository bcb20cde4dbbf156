"""The published methods that CSR-ADM is compared with."""
