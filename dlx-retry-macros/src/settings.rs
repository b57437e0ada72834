//! The keys inside the attribute's brackets.

use std::time::Duration;

use dlx_retry_syntax::{Delays, Mistake, limits, parse_backoff, parse_duration, parse_jitter};
use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Expr, Ident, Lit, Result, Token};

/// Each key, with a value to show in messages.
const KEYS: [(&str, &str); 7] = [
    ("retries", "3"),
    ("backoff", "\"5s,30s,5m\""),
    ("jitter", "0.25"),
    ("timeout", "\"30s\""),
    ("crashes", "3"),
    ("batch", "100"),
    ("linger", "\"200ms\""),
];

#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) retries: Option<u32>,
    pub(crate) backoff: Option<Delays>,
    pub(crate) jitter: Option<f64>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) crashes: Option<u32>,
    pub(crate) batch: Option<usize>,
    pub(crate) linger: Option<Duration>,
    /// Where `batch` or `linger` is written, if one is.
    pub(crate) batch_key: Option<Span>,
}

impl Parse for Settings {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut settings = Self::default();
        let mut seen = Vec::new();
        let mut backoff_span = Span::call_site();
        while !input.is_empty() {
            let key = Ident::parse_any(input).map_err(|error| unknown_key(error.span()))?;
            let Some((name, example)) = KEYS.into_iter().find(|(name, _)| key == name) else {
                return Err(unknown_key(key.span()));
            };
            if seen.contains(&name) {
                return Err(Error::new(
                    key.span(),
                    format!("`{name}` is given twice; remove one"),
                ));
            }
            seen.push(name);

            let form = format!("write a literal value, as in `{name} = {example}`");
            let value = input
                .parse::<Token![=]>()
                .and_then(|_| input.parse::<Expr>());
            let value = value.map_err(|_| Error::new(key.span(), &form))?;
            let Some(literal) = literal(&value) else {
                let hint = "; for a value known at run time, pass a `Policy` to `.policy()`";
                return Err(Error::new_spanned(value, form + hint));
            };
            match settings.set(name, literal) {
                Ok(true) => {}
                Ok(false) => return Err(Error::new(literal.span(), form)),
                Err(mistake) => return Err(Error::new(literal.span(), mistake)),
            }
            if name == "backoff" {
                backoff_span = literal.span();
            }
            if name == "batch" || name == "linger" {
                settings.batch_key.get_or_insert(key.span());
            }
            if !input.is_empty() && input.parse::<Option<Token![,]>>()?.is_none() {
                return Err(input.error("put a comma between settings"));
            }
        }
        settings.check_every_delay_is_used(backoff_span)?;
        Ok(settings)
    }
}

impl Settings {
    /// Gives `false` when the key doesn't take this kind of literal.
    fn set(&mut self, key: &str, value: &Lit) -> std::result::Result<bool, Mistake> {
        match (key, value) {
            ("retries", Lit::Int(number)) => {
                let retries = number.base10_parse().unwrap_or(u32::MAX);
                limits::check_retries(retries)?;
                self.retries = Some(retries);
            }
            ("crashes", Lit::Int(number)) => {
                let crashes = number.base10_parse().unwrap_or(u32::MAX);
                limits::check_crashes(crashes)?;
                self.crashes = Some(crashes);
            }
            ("backoff", Lit::Str(text)) => self.backoff = Some(parse_backoff(&text.value())?),
            ("timeout", Lit::Str(text)) => {
                let timeout = parse_duration(&text.value())?;
                limits::check_timeout(timeout)?;
                self.timeout = Some(timeout);
            }
            ("batch", Lit::Int(number)) => {
                let size = number.base10_parse().unwrap_or(usize::MAX);
                limits::check_batch(size)?;
                self.batch = Some(size);
            }
            ("linger", Lit::Str(text)) => {
                let linger = parse_duration(&text.value())?;
                limits::check_linger(linger)?;
                self.linger = Some(linger);
            }
            ("jitter", Lit::Bool(on)) => self.jitter = on.value.then_some(limits::DEFAULT_JITTER),
            ("jitter", Lit::Str(text)) => self.jitter = Some(parse_jitter(&text.value())?),
            ("jitter", Lit::Float(share)) => {
                self.jitter = Some(parse_jitter(share.base10_digits())?)
            }
            ("jitter", Lit::Int(share)) => self.jitter = Some(parse_jitter(share.base10_digits())?),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn check_every_delay_is_used(&self, span: Span) -> Result<()> {
        match (&self.backoff, self.retries) {
            (
                Some(Delays {
                    delays,
                    listed: true,
                }),
                Some(retries),
            ) if delays.len() > retries as usize => {
                let listed = delays.len();
                let fewer = if retries == 0 {
                    "remove `backoff`"
                } else {
                    "list fewer"
                };
                Err(Error::new(
                    span,
                    format!(
                        "more delays than `retries = {retries}` can use; {fewer}, or write `retries = {listed}`"
                    ),
                ))
            }
            _ => Ok(()),
        }
    }
}

/// Looks through the invisible group around a `macro_rules!` argument.
fn literal(value: &Expr) -> Option<&Lit> {
    match value {
        Expr::Lit(value) => Some(&value.lit),
        Expr::Group(group) => literal(&group.expr),
        _ => None,
    }
}

fn unknown_key(span: Span) -> Error {
    let keys = KEYS.map(|(name, _)| format!("`{name}`")).join(", ");
    Error::new(
        span,
        format!("unknown key; write `key = value` with one of {keys}"),
    )
}
