"""What `explain` and `verify` return."""

from graphcomp._debug.findings import ReportData


class Report(ReportData):
    """The findings for one call. Print it, or let a notebook display it."""

    # The renderers load rich, which `import graphcomp` should not pay for.
    def __repr__(self) -> str:
        from graphcomp._debug import terminal

        return terminal.render(self).plain

    def _repr_html_(self) -> str:
        from graphcomp._debug import page

        return page.embedded(self)
