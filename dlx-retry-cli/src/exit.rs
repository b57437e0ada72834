//! How a command ends, and its exit code.

use std::fmt::Display;
use std::process::ExitCode;

use console::style;
use dlx_retry::ErrorKind;

use crate::{terminal, words};

pub(crate) type Outcome<T = ()> = Result<T, Exit>;

/// Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    /// Whoever read the output has had enough.
    PipeClosed = 0,
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Busy = 4,
    Unfinished = 5,
    Danger = 6,
}

#[derive(Debug)]
pub(crate) struct Exit {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl Code {
    pub(crate) fn because(self, message: impl Display) -> Exit {
        Exit {
            code: self,
            message: message.to_string(),
        }
    }
}

impl Exit {
    pub(crate) fn report(&self) -> ExitCode {
        let label = match self.code {
            Code::PipeClosed | Code::Danger => return ExitCode::from(self.code as u8),
            Code::Unfinished => style("stopped:").yellow(),
            _ => style("error:").red(),
        };
        let label = label.bold().for_stderr();
        terminal::tell(format!("{label} {}", words::safe(&self.message)));
        ExitCode::from(self.code as u8)
    }
}

impl From<dlx_retry::Error> for Exit {
    fn from(error: dlx_retry::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => Code::Usage,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::Busy => Code::Busy,
            _ => Code::Failed,
        };
        code.because(error)
    }
}
