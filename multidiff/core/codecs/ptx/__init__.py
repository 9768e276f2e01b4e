"""The PTX codec. It codes each line as a template and its numbers, and each register by its move-to-front rank."""
