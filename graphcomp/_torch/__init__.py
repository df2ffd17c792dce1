"""Every private torch API that graphcomp uses. A new torch release can break only this package."""
