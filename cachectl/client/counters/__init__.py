"""Write-behind counters."""
