"""The public functions and the primitives behind them."""
