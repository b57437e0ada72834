//! What each request does. A GET only looks, and each change takes a POST.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{RawQuery, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use tokio::time::timeout;

use super::app::App;
use super::editing;
use super::guard::{Token, guard};
use super::jobs::Action;
use super::looks::{Found, Look, Purpose};
use super::pages::{self, Page};
use super::place::{Fields, Place};
use crate::exit::{Code, Outcome};
use crate::values;
use crate::work::choice::{Choice, Goal};
use crate::work::export_file::Archive;
use crate::work::lot::Lot;
use crate::work::pacing::Pacing;

/// A reading that ends within this time shows no page of progress.
const PATIENCE: Duration = Duration::from_millis(1500);

type Shared = State<Arc<App>>;
type Answer = Result<Response, Page>;

pub(super) fn all(app: Arc<App>, token: Token) -> Router {
    let look = |purpose| get(move |app, query| look(app, query, purpose));
    let style = async || {
        (
            [(CONTENT_TYPE, "text/css")],
            include_str!("pages/style.css"),
        )
    };
    let routes = [
        ("", get(overview)),
        ("style.css", get(style)),
        ("list", look(Purpose::List)),
        ("show", look(Purpose::Show)),
        ("replay", look(Purpose::Replay).post(replay)),
        ("purge", look(Purpose::Purge).post(purge)),
        ("edit", post(edit)),
        ("read-again", post(read_again)),
        ("stop-reading", post(stop_reading)),
        ("job", get(job).post(stop_job)),
    ];
    let home = format!("/{token}/");
    let add = |router: Router<_>, (path, route)| router.route(&format!("{home}{path}"), route);
    let router = routes.into_iter().fold(Router::new(), add);
    let router = router.fallback(async move || Redirect::to(&home));
    (router.layer(from_fn_with_state(token, guard))).with_state(app)
}

async fn overview(State(app): Shared, RawQuery(query): RawQuery) -> Page {
    pages::overview(&app, query.as_deref() == Some("live"))
}

async fn look(State(app): Shared, RawQuery(query): RawQuery, purpose: Purpose) -> Answer {
    let place = Place::read(query)?;
    let summary = app.summary_of(&place.lot)?;
    if matches!(purpose, Purpose::Replay | Purpose::Purge) {
        may_change(&app)?;
    }
    if let Err(exit) = place.filter() {
        return Err(pages::bad_search(&place, exit));
    }
    let look = app.looks.at(&app, purpose, place.clone());
    let Ok(ended) = timeout(PATIENCE, look.ended.wait()).await else {
        return Ok(pages::waiting(&app, &look).into_response());
    };
    let page = match &ended.found {
        Ok(Found::List(all)) => {
            let listing = all.at(&look.place, &place).unwrap_or(&all.whole);
            pages::list(&app, &place, listing, (all.coverage, ended.at), &summary)
        }
        Ok(Found::Message(shown)) => pages::message(&app, &look, shown),
        Ok(Found::Count(choice)) => pages::confirm(&look, choice),
        Err(exit) => {
            // So that reloading tries again.
            app.looks.forget(&look);
            pages::failed(&look, exit)
        }
    };
    Ok(page.into_response())
}

async fn replay(State(app): Shared, form: Bytes) -> Answer {
    let mut form = Fields::read(&form);
    let look = counted(&app, &mut form, Purpose::Replay)?;
    let rate = form.take_filled("rate").map(|rate| values::rate(&rate));
    let rate = rate.transpose().map_err(|it| Code::Usage.because(it))?;
    let pacing = Pacing::new(rate, form.take("keep-going").is_some());
    start(&app, &look, || {
        Ok((Action::Replay(pacing.into(), None), None))
    })
}

async fn purge(State(app): Shared, form: Bytes) -> Answer {
    let mut form = Fields::read(&form);
    let look = counted(&app, &mut form, Purpose::Purge)?;
    let path = match form.take("export").as_deref() {
        Some("yes") => Some(export_path(&look.place.lot, look.number)?),
        Some("no") => None,
        _ => {
            return Err(Code::Usage
                .because("say whether to export them first")
                .into());
        }
    };
    start(&app, &look, || {
        let archive = path.as_deref().map(Archive::create).transpose()?;
        Ok((Action::Purge(archive), path))
    })
}

async fn edit(State(app): Shared, RawQuery(query): RawQuery, form: Bytes) -> Answer {
    may_change(&app)?;
    let (place, mut form) = (Place::read(query)?, Fields::read(&form));
    app.summary_of(&place.lot)?;
    let look = form.take_number("look")?;
    let (to, was_json) = (form.take_filled("to"), form.take("json").is_some());
    let way = Goal::Replay(to.as_deref()).way_for_none(&place.lot);
    let (&[id], Some(body), Some(to)) = (&place.filter()?.id[..], form.take("body"), &way.to)
    else {
        return Err(Code::Usage
            .because("name one message, its new body and a queue")
            .into());
    };
    if let Some(fault) = editing::json_fault(&body).filter(|_| was_json) {
        return Err(pages::bad_edit(&place, look, (to, &body), &fault));
    }
    let action = Action::Replay(Box::default(), Some(body));
    let parts = vec![(way, [id].into_iter().collect())];
    let job = app
        .jobs
        .start(&app, (look, &place.lot), parts, (action, None));
    Ok(Redirect::to(&job.url()).into_response())
}

async fn read_again(State(app): Shared, RawQuery(query): RawQuery) -> Answer {
    let place = Place::read(query)?;
    app.looks.forget_all_of(&place.lot);
    Ok(Redirect::to(&place.url("list")).into_response())
}

async fn stop_reading(State(app): Shared, form: Bytes) -> Answer {
    let number = Fields::read(&form).take_number("look")?;
    let look = app.looks.numbered(number);
    let url = look.map_or("./".into(), |look| {
        look.progress.stop.cancel();
        look.place.url(look.purpose.path())
    });
    Ok(Redirect::to(&url).into_response())
}

async fn job(State(app): Shared, RawQuery(query): RawQuery) -> Answer {
    let job = app.jobs.numbered(job_number(query)?)?;
    let _ = timeout(PATIENCE / 5, job.ended.wait()).await;
    Ok(pages::job(&job).into_response())
}

async fn stop_job(State(app): Shared, RawQuery(query): RawQuery) -> Answer {
    let job = app.jobs.numbered(job_number(query)?)?;
    job.progress.stop.cancel();
    Ok(Redirect::to(&job.url()).into_response())
}

fn job_number(query: Option<String>) -> Outcome<u64> {
    Fields::read(query.unwrap_or_default().as_bytes()).take_number("number")
}

fn may_change(app: &App) -> Result<(), Page> {
    match app.is_read_only {
        true => Err(pages::read_only()),
        false => Ok(()),
    }
}

/// The count that the operator was shown.
fn counted(app: &App, form: &mut Fields, purpose: Purpose) -> Result<Arc<Look>, Page> {
    may_change(app)?;
    let look = app.looks.numbered(form.take_number("look")?);
    (look.filter(|look| look.purpose == purpose)).ok_or_else(pages::out_of_date)
}

/// Takes what was counted, and only once, however often the form is sent.
fn start(
    app: &Arc<App>,
    look: &Look,
    prepare: impl FnOnce() -> Outcome<(Action, Option<PathBuf>)>,
) -> Answer {
    let found = look.ended.get().map(|ended| &ended.found);
    let Some(Ok(Found::Count(Choice { parts, .. }))) = found.filter(|_| app.looks.forget(look))
    else {
        return Err(pages::out_of_date());
    };
    let job = (app.jobs).start(
        app,
        (look.number, &look.place.lot),
        parts.clone(),
        prepare()?,
    );
    Ok(Redirect::to(&job.url()).into_response())
}

/// A new file in the folder that `dlx ui` was started in.
fn export_path(lot: &Lot, number: u64) -> Outcome<PathBuf> {
    let is_plain = |it: &char| it.is_ascii_alphanumeric() || "-_.".contains(*it);
    let name = String::from_iter(lot.name().chars().filter(is_plain).take(100));
    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    std::path::absolute(format!("purged-{name}-{time}-{number}.jsonl"))
        .map_err(|error| Code::Failed.because(format!("cannot find the current folder: {error}")))
}
