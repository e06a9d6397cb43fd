"""Group norm and batch norm, with their epilogues."""
