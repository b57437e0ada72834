//! What a URL names: a parking lot, a filter and a page. A filter's keys are the commands' options.

use clap::Parser;
use url::form_urlencoded::{Serializer, parse};

use crate::exit::{Code, Outcome};
use crate::work::filter::Filter;
use crate::work::lot::Lot;

#[derive(Clone, PartialEq)]
pub(super) struct Place {
    pub(super) lot: Lot,
    /// As typed, without the empty ones.
    pub(super) filters: Vec<(String, String)>,
    /// From 0.
    pub(super) page: u64,
    /// As `--to`.
    pub(super) to: Option<String>,
}

/// The fields of a query or a form.
pub(super) struct Fields(Vec<(String, String)>);

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    filter: Filter,
}

impl Fields {
    pub(super) fn read(encoded: &[u8]) -> Self {
        Self(parse(encoded).into_owned().collect())
    }

    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(key, _)| key == name)?;
        Some(self.0.remove(index).1)
    }

    /// Without the spaces that come with pasting, and `None` if nothing else is there.
    pub(super) fn take_filled(&mut self, name: &str) -> Option<String> {
        Some(self.take(name)?.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub(super) fn take_number(&mut self, name: &str) -> Outcome<u64> {
        let number = self.take(name).and_then(|number| number.parse().ok());
        number.ok_or_else(|| Code::Usage.because(format!("`{name}` must be a number")))
    }
}

impl Place {
    pub(super) fn of(lot: &Lot) -> Self {
        Self {
            lot: lot.clone(),
            filters: Vec::new(),
            page: 0,
            to: None,
        }
    }

    pub(super) fn read(query: Option<String>) -> Outcome<Self> {
        let mut fields = Fields::read(query.unwrap_or_default().as_bytes());
        let lot = (fields.take("queue").map(Lot::Ours)).or(fields.take("dlq").map(Lot::Foreign));
        let lot = lot.ok_or_else(|| Code::Usage.because("the address names no queue"))?;
        let page = fields.take_number("page").unwrap_or(1).saturating_sub(1);
        let to = fields.take_filled("to").filter(|_| lot.is_foreign());
        let filters = (fields.0.into_iter()).map(|(key, value)| (key, value.trim().to_owned()));
        let filters = filters.filter(|(_, value)| !value.is_empty()).collect();
        Ok(Self {
            lot,
            filters,
            page,
            to,
        })
    }

    pub(super) fn filter(&self) -> Outcome<Filter> {
        let options = (self.filters.iter()).map(|(key, value)| format!("--{key}={value}"));
        let parsed = Options::try_parse_from(["dlx".into()].into_iter().chain(options));
        parsed.map(|options| options.filter).map_err(|error| {
            let text = error.to_string();
            let first_line = text.lines().next().unwrap_or_default();
            Code::Usage.because(first_line.trim_start_matches("error: "))
        })
    }

    pub(super) fn value(&self, key: &str) -> Option<&str> {
        let found = self.filters.iter().find(|(name, _)| name == key);
        found.map(|(_, value)| value.as_str())
    }

    /// On its first page, with this in place of any filter with the same key.
    pub(super) fn with(&self, key: &str, value: impl ToString) -> Self {
        let mut place = self.without(key);
        place.filters.push((key.into(), value.to_string()));
        place
    }

    pub(super) fn without(&self, key: &str) -> Self {
        let mut place = self.on_page(0);
        place.filters.retain(|(name, _)| name != key);
        place
    }

    pub(super) fn on_page(&self, page: u64) -> Self {
        let place = self.clone();
        Self { page, ..place }
    }

    pub(super) fn lot_field(&self) -> (&'static str, &str) {
        let key = if self.lot.is_foreign() {
            "dlq"
        } else {
            "queue"
        };
        (key, self.lot.name())
    }

    /// Relative, so that the token in front of it stays.
    pub(super) fn url(&self, path: &str) -> String {
        let mut query = Serializer::new(String::new());
        query.extend_pairs([self.lot_field()]);
        query.extend_pairs(&self.filters);
        query.extend_pairs(self.to.iter().map(|to| ("to", to)));
        if self.page > 0 {
            query.append_pair("page", &self.page.saturating_add(1).to_string());
        }
        format!("{path}?{}", query.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_the_same_place_again_whatever_is_in_a_name() {
        let place = Place::of(&Lot::Foreign("a/../b &c=é#".into()));
        let place = place.with("body", "--all \"x\"").on_page(2);
        let query = place.url("list").strip_prefix("list?").map(String::from);
        assert!(Place::read(query).unwrap() == place);
        assert!(!place.filter().unwrap().is_empty());
    }

    #[test]
    fn a_misspelt_filter_is_refused_and_so_cannot_widen_a_purge() {
        let place = Place::read(Some("queue=q&grop=00000000&body=".into())).unwrap();
        assert!(place.filter().err().unwrap().message.contains("--grop"));
    }
}
