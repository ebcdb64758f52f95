"""Look-ups that use their index although PostgreSQL has no statistics on the agent yet."""


def rows_with(table: str, column: str, value: str) -> str:
    """A subquery for the agent's rows with this value in an indexed column.

    The planner expects one row of a new agent in all, and may as well walk any other index. An order that only the
    column's own index has tips the choice. With `=` it would drop that order, and `offset 0` keeps other tests out.
    """
    return f"""(
        select * from {table} where workspace = $1 and agent = $2 and {column} between {value} and {value}
        order by {column} offset 0
    )"""


UNREAD = "(select * from feedback where workspace = $1 and agent = $2 and not digested order by seq offset 0)"
