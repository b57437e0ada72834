//! HTTP to the management API. No message here may quote its URL, which can hold a password.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use dlx_retry::lapin::uri::AMQPScheme;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, TlsConfig, parse_pem};
use url::Url;

use crate::broker::Broker;
use crate::exit::{Code, Exit, Outcome};

const DEADLINE: Duration = Duration::from_secs(30);
/// RabbitMQ 3.10 has been seen to answer a list of queues with a 500 just after it started.
const MOST_TRIES: u32 = 8;
const PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Client {
    agent: Agent,
    /// With no account in it, and no slash at its end.
    root: String,
    authorization: String,
    pub(super) vhost: String,
}

impl Client {
    pub(super) fn new(url: &str, broker: &Broker) -> Outcome<Self> {
        let url = parse(url)?;
        let node = broker.address()?.nodes()?.swap_remove(0);
        let secure = url.scheme() == "https";
        let account = if !url.username().is_empty() {
            let account = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            percent_decode_str(&account).collect()
        } else if node.scheme == AMQPScheme::AMQPS && !secure {
            return Err(invalid(
                "it would send the password of an amqps:// address unencrypted; use https://, or \
                 name an account in it",
            ));
        } else {
            let user = &node.authority.userinfo;
            format!("{}:{}", user.username, user.password).into_bytes()
        };
        let mut config = Agent::config_builder()
            .timeout_global(Some(DEADLINE))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false);
        if secure {
            config = config.tls_config(tls(broker)?);
        }
        let path = url.path().trim_end_matches('/');
        let path = path.strip_suffix("/api").unwrap_or(path);
        Ok(Self {
            agent: config.build().into(),
            root: url.origin().ascii_serialization() + path,
            authorization: format!("Basic {}", BASE64_STANDARD.encode(account)),
            vhost: node.vhost,
        })
    }

    /// Every object of one type in the vhost.
    pub(super) fn list<T: DeserializeOwned>(&self, objects: &str, query: &str) -> Outcome<Vec<T>> {
        self.get(objects, &format!("/{}{query}", encoded(&self.vhost)))
    }

    pub(super) fn get<T: DeserializeOwned>(&self, objects: &str, rest: &str) -> Outcome<T> {
        let failed = |cause: &dyn Display| {
            let root = &self.root;
            Code::Failed.because(format!("cannot list {objects} at {root}: {cause}"))
        };
        let mut tries = 1;
        let response = loop {
            let response = self
                .agent
                .get(format!("{}/api/{objects}{rest}", self.root))
                .header("authorization", &self.authorization)
                .call()
                .map_err(|error| failed(&error))?;
            if response.status() != 500 || tries == MOST_TRIES {
                break response;
            }
            tries += 1;
            std::thread::sleep(PAUSE);
        };
        match response.status().as_u16() {
            200 => {
                let body = std::io::BufReader::new(response.into_body().into_reader());
                serde_json::from_reader(body).map_err(|error| {
                    failed(&format!("the answer is not the management API's: {error}"))
                })
            }
            401 | 403 => Err(failed(
                &"the account was refused; check its password, and that it has the `management` \
                  tag and a permission in the vhost",
            )),
            404 => Err(failed(&format!(
                "it has no vhost '{}', or is not the management API",
                self.vhost
            ))),
            _ => Err(failed(&response.status())),
        }
    }

    /// Creates or replaces one object in the vhost, which takes an account with this `tag`.
    pub(super) fn put(&self, objects: &str, name: &str, body: &Value, tag: &str) -> Outcome {
        self.change(Method::PUT, objects, name, body.to_string(), tag)
    }

    pub(super) fn delete(&self, objects: &str, name: &str, tag: &str) -> Outcome {
        self.change(Method::DELETE, objects, name, String::new(), tag)
    }

    fn change(
        &self,
        method: Method,
        objects: &str,
        name: &str,
        body: String,
        tag: &str,
    ) -> Outcome {
        let root = &self.root;
        let verb = if method == Method::PUT {
            "set"
        } else {
            "delete"
        };
        let failed = |cause: &dyn Display| {
            Code::Failed.because(format!("cannot {verb} '{name}' at {root}: {cause}"))
        };
        let (vhost, name) = (encoded(&self.vhost), encoded(name));
        let request = Request::builder()
            .method(method)
            .uri(format!("{root}/api/{objects}/{vhost}/{name}"))
            .header("authorization", &self.authorization)
            .header("content-type", "application/json")
            .body(body)
            .map_err(|error| failed(&error))?;
        let response = self.agent.run(request).map_err(|error| failed(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let answer = response.into_body().read_to_vec().unwrap_or_default();
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        Err(match (status.as_u16(), answer["reason"].as_str()) {
            (401 | 403, _) => failed(&format!(
                "the account was refused; it needs the `{tag}` tag, or give the printed command \
                 to an administrator"
            )),
            (_, Some(reason)) => failed(&reason.trim()),
            _ => failed(&status),
        })
    }
}

fn encoded(name: &str) -> impl Display {
    utf8_percent_encode(name, NON_ALPHANUMERIC)
}

fn invalid(cause: &str) -> Exit {
    Code::Usage.because(format!("the management URL is not valid: {cause}"))
}

fn parse(text: &str) -> Outcome<Url> {
    let Some((_, rest)) = text.split_once("://").filter(|(scheme, _)| {
        ["http", "https"].contains(&scheme.trim().to_ascii_lowercase().as_str())
    }) else {
        return Err(invalid("write one such as http://localhost:15672"));
    };
    // Part of the password would be taken for the host or the path, and shown.
    if rest
        .find(['/', '\\', '?', '#'])
        .is_some_and(|end| rest[end..].contains('@'))
    {
        return Err(invalid(
            "percent-encode any / \\ ? # or @ in the user name or password",
        ));
    }
    Url::parse(text).map_err(|error| invalid(&error.to_string()))
}

/// The same trust and identity as for AMQP.
fn tls(broker: &Broker) -> Outcome<TlsConfig> {
    let system = rustls_native_certs::load_native_certs().certs;
    let system = system
        .iter()
        .map(|der| Certificate::from_der(der).to_owned());
    let mut roots: Vec<_> = system.collect();
    if let Some(pem) = broker.ca_pem()? {
        roots.extend(certificates(&pem, "--ca")?);
    }
    let identity = broker.identity_pem()?.map(|(chain, key)| {
        let key = PrivateKey::from_pem(key.as_bytes())
            .map_err(|_| Code::Usage.because("the file for --key holds no PEM key"))?;
        Outcome::Ok(ClientCert::new_with_certs(
            &certificates(&chain, "--cert")?,
            key,
        ))
    });
    #[allow(
        deprecated,
        reason = "AMQP uses ring, and a second provider would double the build"
    )]
    let provider = rustls::crypto::ring::default_provider();
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(roots.into())
        .client_cert(identity.transpose()?)
        .build())
}

fn certificates(pem: &str, option: &str) -> Outcome<Vec<Certificate<'static>>> {
    let found: Vec<_> = parse_pem(pem.as_bytes())
        .map_while(Result::ok)
        .filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate),
            _ => None,
        })
        .collect();
    if found.is_empty() {
        return Err(Code::Usage.because(format!("the file for {option} holds no PEM certificate")));
    }
    Ok(found)
}
