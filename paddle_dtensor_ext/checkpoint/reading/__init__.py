"""The steps of a load: opening the source together, planning what each rank reads, and sharing the reads out."""
