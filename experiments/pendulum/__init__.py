"""The return of CSR-ADM on Pendulum-P."""
