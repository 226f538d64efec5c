"""Ad logs whose anonymous conversions and clicks get owners from a visit fit."""
