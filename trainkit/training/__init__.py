"""The one LightningModule, the step, metrics and reports."""
