//! Where the broker is, and how to prove who we are.

use std::fmt;

use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use percent_encoding::percent_decode_str;

use crate::model::{Error, ErrorKind};

/// A silent network is noticed after two of these. The broker's default is 60.
const HEARTBEAT_SECONDS: u16 = 15;

/// One broker, or the nodes of a cluster, with the TLS settings for them.
///
/// A URL converts into one, and so does a list of URLs, several joined by commas, or one with several
/// hosts, as in `amqp://app:secret@rabbit-1:5672,rabbit-2:5672/shop`. Nodes are tried in turn. Its
/// `Debug` shows no password.
///
/// `amqps://` trusts the system's certificates. The URL can name PEM files too, as
/// `?cacertfile=ca.pem&certfile=client.pem&keyfile=client.key`, which are read for each connection.
///
/// ```no_run
/// use dlx_retry::Address;
///
/// let cluster = Address::from(["amqps://app:secret@rabbit-1", "amqps://app:secret@rabbit-2"])
///     .ca_pem(std::fs::read_to_string("ca.pem")?)
///     .identity_pem(std::fs::read("client.pem")?, std::fs::read("client.key")?);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Address {
    urls: Vec<String>,
    pub(super) tls: OwnedTLSConfig,
}

impl Address {
    /// Also trusts the certificates in this PEM text, such as a private CA's.
    pub fn ca_pem(mut self, certificates: impl Into<String>) -> Self {
        self.tls.cert_chain = Some(certificates.into());
        self
    }

    /// Presents this client certificate chain and its unencrypted key, both PEM.
    pub fn identity_pem(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls.identity = Some(OwnedIdentity::PKCS8 {
            pem: chain.into(),
            key: key.into(),
        });
        self
    }

    fn of(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let urls = texts
            .into_iter()
            .flat_map(|text| split(text.as_ref()))
            .flat_map(|url| one_for_each_host(&url))
            .collect();
        Self {
            urls,
            tls: OwnedTLSConfig::default(),
        }
    }

    /// Each node's URL, parsed. Their `Display` and `Debug` show the password.
    pub fn nodes(&self) -> Result<Vec<AMQPUri>, Error> {
        if self.urls.is_empty() {
            return Err(Error::invalid(
                "the broker's address is empty; write one such as amqp://localhost:5672",
            ));
        }
        self.urls.iter().map(|url| parse(url)).collect()
    }

    /// Adds the certificates and the key that its URLs name. They hold for all the nodes.
    pub(super) fn with_named_files(mut self) -> Result<Self, Error> {
        let read = |name| {
            let path = self.urls.iter().find_map(|url| parameter(url, name));
            let text = path.map(|path| {
                std::fs::read_to_string(&path).map_err(|error| {
                    let error = Error::from_source(ErrorKind::Certificate, error);
                    error.context(format!("cannot read '{path}', the address's `{name}`"))
                })
            });
            text.transpose()
        };
        self.nodes()?;
        let (trusted, chain, key) = (read("cacertfile")?, read("certfile")?, read("keyfile")?);
        let trusted = trusted.into_iter().chain(self.tls.cert_chain.take());
        self.tls.cert_chain = trusted.reduce(|one, other| format!("{one}\n{other}"));
        Ok(match (chain, key) {
            (None, Some(_)) => {
                return Err(Error::invalid(
                    "the address has a `keyfile`, but no `certfile`",
                ));
            }
            // One file may hold both.
            (Some(chain), key) if self.tls.identity.is_none() => {
                self.identity_pem(chain.clone(), key.unwrap_or(chain))
            }
            _ => self,
        })
    }
}

fn parameter(url: &str, name: &str) -> Option<String> {
    let mut pairs = url.split_once('?')?.1.split('&');
    let value = pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
    Some(percent_decode_str(value).decode_utf8_lossy().into())
}

/// The hosts share the account, the vhost and the query.
fn one_for_each_host(url: &str) -> Vec<String> {
    let after_scheme = url.find("://").map_or(0, |at| at + 3);
    let start = url.rfind('@').map_or(after_scheme, |at| at + 1);
    let end = url[start..]
        .find(['/', '?', '#'])
        .map_or(url.len(), |at| start + at);
    let hosts = url[start..end].split([',', ';']).map(str::trim);
    let hosts = hosts.filter(|host| !host.is_empty() || start == end);
    hosts
        .map(|host| [&url[..start], host, &url[end..]].concat())
        .collect()
}

/// Splits only before a scheme, since a password may hold a comma.
fn split(text: &str) -> Vec<String> {
    let separator =
        |character: char| character == ',' || character == ';' || character.is_whitespace();
    let lower = text.to_ascii_lowercase();
    let starts = lower.match_indices("amqp").map(|(at, _)| at).filter(|&at| {
        text[..at].ends_with(separator)
            && ["amqp://", "amqps://"]
                .iter()
                .any(|scheme| lower[at..].starts_with(scheme))
    });
    let bounds: Vec<_> = [0].into_iter().chain(starts).chain([text.len()]).collect();
    // An env file can leave its quotes on the value.
    let padding = |character| separator(character) || matches!(character, '"' | '\'');
    let urls = bounds
        .windows(2)
        .map(|pair| text[pair[0]..pair[1]].trim_matches(padding));
    urls.filter(|url| !url.is_empty())
        .map(String::from)
        .collect()
}

/// No message here may quote the URL, or any part that could be a piece of the password.
fn parse(url: &str) -> Result<AMQPUri, Error> {
    let invalid =
        |cause: &str| Error::invalid(format!("the broker's address is not valid: {cause}"));
    let rest = match url.split_once("://") {
        Some((scheme, rest))
            if ["amqp", "amqps"].contains(&scheme.to_ascii_lowercase().as_str()) =>
        {
            rest
        }
        _ => return Err(invalid("it must start with amqp:// or amqps://")),
    };
    if rest
        .find(['/', '?', '#'])
        .is_some_and(|end| rest[end..].contains('@'))
    {
        return Err(invalid(
            "percent-encode any / ? # or @ in the user name, password or vhost (/ is %2f)",
        ));
    }
    let names_a_file = ["cacertfile", "certfile", "keyfile"].map(|name| parameter(url, name));
    if names_a_file.iter().any(Option::is_some) && !url.to_ascii_lowercase().starts_with("amqps") {
        return Err(invalid(
            "it names a certificate, so it must start with amqps://",
        ));
    }
    let mut uri: AMQPUri = url.parse().map_err(|cause: String| invalid(&cause))?;
    // By the letter, `amqp://host/` names the vhost "". Nobody means that.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    Ok(uri)
}

/// The node's URL without the password.
pub(super) fn shown(uri: &AMQPUri) -> String {
    let AMQPUri {
        scheme,
        authority,
        vhost,
        ..
    } = uri;
    let vhost = vhost.replace('/', "%2f");
    format!(
        "{scheme}://{}@{}:{}/{vhost}",
        authority.userinfo.username, authority.host, authority.port
    )
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let urls = self
            .urls
            .iter()
            .map(|url| parse(url).as_ref().map_or("(not valid)".into(), shown));
        f.debug_list().entries(urls).finish()
    }
}

impl From<&str> for Address {
    fn from(url: &str) -> Self {
        Self::of([url])
    }
}

impl From<String> for Address {
    fn from(url: String) -> Self {
        Self::of([url])
    }
}

impl From<&String> for Address {
    fn from(url: &String) -> Self {
        Self::of([url])
    }
}

impl<Url: AsRef<str>> From<Vec<Url>> for Address {
    fn from(urls: Vec<Url>) -> Self {
        Self::of(urls)
    }
}

impl<Url: AsRef<str>, const N: usize> From<[Url; N]> for Address {
    fn from(urls: [Url; N]) -> Self {
        Self::of(urls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_type_them() {
        let expected = r#"["amqp://me@a:5672/%2f", "amqps://guest@b:5671/%2f"]"#;
        for text in [
            "amqp://me:se,cret@a:5672/%2f,amqps://b",
            " amqp://me:se,cret@a/ ,\r\n AMQPS://b//, ",
            "\"amqp://me:se,cret@a;amqps://b\"\r",
        ] {
            let address = Address::from(text);
            assert_eq!(format!("{address:?}"), expected, "{text}");
            assert_eq!(
                address.nodes().unwrap()[0].authority.userinfo.password,
                "se,cret"
            );
        }
    }

    #[test]
    fn several_hosts_share_the_account_and_the_vhost() {
        let address = Address::from("amqp://me:se,cret@a:1, [::1]:2,c/shop?heartbeat=5");
        let expected = r#"["amqp://me@a:1/shop", "amqp://me@::1:2/shop", "amqp://me@c:5672/shop"]"#;
        assert_eq!(format!("{address:?}").replace("[::1]", "::1"), expected);
        for node in address.nodes().unwrap() {
            assert_eq!(node.authority.userinfo.password, "se,cret");
            assert_eq!(node.query.heartbeat, Some(5));
        }
        assert_eq!(
            Address::from("amqp://h1:5672,h2:5672")
                .nodes()
                .unwrap()
                .len(),
            2
        );
    }

    #[test]
    fn a_bad_address_is_explained_without_its_password() {
        for (url, cause) in [
            ("amqp://me:123/hunter@host", "percent-encode"),
            ("amqp://me:hun#hunter@host", "percent-encode"),
            ("hunter:hunter@host", "must start with amqp://"),
            ("amqp://me:hunter@host:port", "port"),
            ("amqp://me:hunter@host?cacertfile=ca.pem", "amqps://"),
            ("", "is empty"),
        ] {
            let address = Address::from(url);
            let shown = format!("{address:?} {}", address.nodes().unwrap_err());
            assert!(
                shown.contains(cause) && !shown.contains("hunter"),
                "{shown}"
            );
        }
    }
}
