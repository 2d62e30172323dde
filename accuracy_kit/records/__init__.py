"""The one table that every source becomes, and how it is stored. Loads without torch."""
