"""Reads other programs' logs, and any log that went through a spreadsheet. What could mean two things is refused.

`reader` leads from a file to a PowerLog. Read the rest in the order in which it uses them:

    textlines     the file as lines
    names         the role and the unit that a column's name gives
    grid          the header and the rows among the lines
    column        the cells under one name
    longform      the rows of power, in a log with a row for each field
    sheet         the columns by role, as numbers in our units
    notation      a column as numbers, by its decimal mark
    times         a column as seconds
    gpus          each GPU's rows, in order of time
    doubts        signs that the rows are not one GPU's samples
"""
