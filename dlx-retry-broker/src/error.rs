//! Why there is no broker.

use std::fmt;

/// A test broker could not be started or controlled. The text says why.
pub struct BrokerError(String);

impl BrokerError {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Adds the broker's own account of a failed start.
    pub(super) fn with_log(self, log: &str) -> Self {
        let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
        // The cause comes first, and pages of crash reports follow it.
        let first_error = lines.iter().position(|line| line.contains("[error]"));
        let from = first_error.unwrap_or(lines.len().saturating_sub(30));
        let excerpt = lines[from..lines.len().min(from + 30)].join("\n");
        Self(format!("{self}. From its log:\n{excerpt}"))
    }
}

impl fmt::Display for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// Tests unwrap this error, and a derived `Debug` would escape its line breaks.
impl fmt::Debug for BrokerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BrokerError {}

pub(super) trait Context<T> {
    /// Turns an error into "cannot `action`: cause".
    fn cannot(self, action: impl fmt::Display) -> Result<T, BrokerError>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn cannot(self, action: impl fmt::Display) -> Result<T, BrokerError> {
        self.map_err(|cause| BrokerError(format!("cannot {action}: {cause}")))
    }
}
