"""What every family needs: the loader, argument checks, DLPack and stored formats."""
