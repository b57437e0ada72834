//! What a server says that it is, when a connection opens.

use std::fmt;

use lapin::types::FieldTable;

use crate::format::headers::{as_text, field};
use crate::support::text::printable;

/// RabbitMQ's version. One that cannot be read counts as older than any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) [u32; 3]);

impl Version {
    pub(crate) const OLDEST_TESTED: Self = Self([3, 10, 0]);

    fn parse(text: &str) -> Self {
        let mut numbers = text.split(|character: char| !character.is_ascii_digit());
        Self([(); 3].map(|()| {
            numbers
                .next()
                .and_then(|number| number.parse().ok())
                .unwrap_or(0)
        }))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Server {
    RabbitMq(Version),
    /// Any other product, with its name and version as printable text.
    Untested(String),
}

impl Server {
    /// From the properties in `connection.start`.
    pub(super) fn read(properties: &FieldTable) -> Self {
        let text = |name| field(properties, name).and_then(as_text);
        let version = text("version").unwrap_or_default();
        match text("product") {
            Some(product) if is_rabbitmq(product) => Self::RabbitMq(Version::parse(version)),
            Some(product) => Self::Untested(printable(format!("{product} {version}").trim(), 100)),
            None => Self::default(),
        }
    }

    /// Another product's numbers say nothing of what it can do, so it counts as older than any.
    pub(crate) fn version(&self) -> Version {
        match self {
            Self::RabbitMq(version) => *version,
            Self::Untested(_) => Version::default(),
        }
    }

    /// Its name, unless it is RabbitMQ.
    pub(crate) fn untested(&self) -> Option<&str> {
        match self {
            Self::RabbitMq(_) => None,
            Self::Untested(name) => Some(name),
        }
    }
}

impl Default for Server {
    fn default() -> Self {
        Self::Untested("a server that gives no name".into())
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RabbitMq(version) => version.fmt(f),
            Self::Untested(name) => f.write_str(name),
        }
    }
}

/// The commercial builds put their vendor first, and keep the version numbers.
fn is_rabbitmq(product: &str) -> bool {
    product.strip_suffix("RabbitMQ").is_some_and(|vendor| {
        vendor
            .split_whitespace()
            .all(|word| matches!(word, "VMware" | "Tanzu"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::headers::from_text;

    fn server(product: &str, version: &str) -> Server {
        let mut properties = FieldTable::default();
        properties.insert("product".into(), from_text(product));
        properties.insert("version".into(), from_text(version));
        Server::read(&properties)
    }

    #[test]
    fn versions_compare_by_number() {
        let versions =
            ["tanzu", "3.9.29", "3.13.2", "3.13.3-rc.1", "3.13.10", "4.0"].map(Version::parse);
        assert!(versions.is_sorted_by(|older, newer| older < newer));
        assert_eq!(versions[3], Version([3, 13, 3]));
    }

    #[test]
    fn only_rabbitmq_has_a_version_that_counts() {
        for product in ["RabbitMQ", "Tanzu RabbitMQ"] {
            assert_eq!(server(product, "4.2.5").version(), Version([4, 2, 5]));
        }
        for product in ["LavinMQ", "Proxy for RabbitMQ", "RabbitMQ proxy", ""] {
            assert_eq!(server(product, "9.1.0").version(), Version::default());
        }
        assert_eq!(server("Other\n", "2.4").untested(), Some(r"Other\n 2.4"));
        assert!(Server::read(&FieldTable::default()).untested().is_some());
    }
}
