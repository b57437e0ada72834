//! Keeps out everyone but the operator, and other sites that the operator's browser has open.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::exit::{Code, Outcome};

const CONTENT_POLICY: &str = "default-src 'none'; style-src 'self'; form-action 'self'; \
    base-uri 'none'; frame-ancestors 'none'";

/// The first part of every path. A cookie would be sent to every other port of this machine too.
#[derive(Clone)]
pub(super) struct Token(Arc<str>);

impl Token {
    pub(super) fn new() -> Outcome<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|error| Code::Failed.because(format!("cannot make a token: {error}")))?;
        Ok(Self(format!("{:032x}", u128::from_le_bytes(bytes)).into()))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(super) async fn guard(State(token): State<Token>, request: Request, next: Next) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    let mut response = match refusal(&token, method, path, request.headers()) {
        Some(cause) => (StatusCode::FORBIDDEN, cause).into_response(),
        None => next.run(request).await,
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, a browser would hide the origin of our own forms.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

fn refusal(token: &Token, method: &Method, path: &str, all: &HeaderMap) -> Option<&'static str> {
    let text = |name| all.get(name).map(|it| it.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    // Any port, since an SSH tunnel may have another. Any other name could be someone else's site.
    let is_local = |it: Authority| ["127.0.0.1", "localhost", "[::1]"].contains(&it.host());
    if !host.parse().is_ok_and(is_local) {
        return Some("This answers only as 127.0.0.1 or localhost.");
    }
    let is_own = match text(header::ORIGIN) {
        Some(origin) => origin.strip_prefix("http://") == Some(host),
        None => method.is_safe(),
    };
    if !is_own {
        return Some("This takes a request only from its own pages.");
    }
    let given = path.split('/').nth(1).unwrap_or_default();
    let has_token = bool::from(given.as_bytes().ct_eq(token.0.as_bytes()));
    (!has_token).then_some("Open the whole address that `dlx ui` printed when it started.")
}
