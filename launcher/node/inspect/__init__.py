"""Find out where ranks are and how they are getting on."""
