"""A model for every client: training them, their graph, and what they reveal."""
