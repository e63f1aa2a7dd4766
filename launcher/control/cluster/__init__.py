"""Who is in the job, who coordinates it, and which nodes are fit."""
