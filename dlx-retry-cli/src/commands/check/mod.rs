//! `dlx check`

mod recheck;
mod renew;

use std::time::{Duration, Instant};

use console::style;
use serde_json::json;

use crate::audit::{self, Audit, Finding, Level, Shield};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::management::Management;
use crate::shape::Shape;
use crate::work::lot::{Lot, Lots};
use crate::{terminal, words};

/// By default the broker's statistics are at most ten seconds old.
const STATISTICS_PATIENCE: Duration = Duration::from_secs(15);
const STATISTICS_POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Work queues, or patterns such as 'blocks.*'
    #[arg(value_name = "QUEUE", required = true)]
    queues: Vec<String>,

    /// Set the policies that it prints, after asking, and check again. The account needs the
    /// `policymaker` tag, or `administrator` for an operator policy
    #[arg(long)]
    fix: bool,

    /// Don't ask; required with --fix when there is no terminal
    #[arg(long, short, requires = "fix")]
    yes: bool,

    #[command(flatten)]
    shape: Shape,
}

pub(crate) async fn run(args: &Args, broker: &Broker, json: bool) -> Outcome {
    let management = Management::new(broker)?.ok_or_else(|| {
        Code::Usage.because(
            "only the management API shows policies; add --management URL, such as \
             http://localhost:15672",
        )
    })?;
    if args.fix && !args.yes && !terminal::can_ask() {
        let message = "there is no terminal to ask on; add --yes, or leave out --fix to look first";
        return Err(Code::Usage.because(message));
    }
    let (queues, dlq) = (args.queues.clone(), Vec::new());
    let (lots, mut all_dangers) = (Lots { queues, dlq }.resolve(broker)?, 0);
    for queue in lots.iter().map(Lot::name) {
        let (audit, applied) = check(queue, args, broker, &management).await?;
        let dangers = dangers_in(&audit);
        all_dangers += dangers;
        terminal::despite_closed_pipe(if json {
            terminal::print_json(&json!({
                "queue": queue, "dangers": dangers, "findings": audit.findings,
                "policies": audit.shields, "applied": applied,
            }))
        } else {
            terminal::print(text(&audit) + &verdict(queue, dangers, lots.len() > 1))
        })?;
    }
    match all_dangers {
        0 => Ok(()),
        _ => Err(Code::Danger.because("messages are in danger")),
    }
}

/// Also gives the policies that it has set.
async fn check(
    queue: &str,
    args: &Args,
    broker: &Broker,
    management: &Management,
) -> Outcome<(Audit, Vec<Shield>)> {
    let topology = args.shape.topology(queue)?;
    let look = |after_a_fix: bool| {
        let mut snapshot = management.snapshot_of(queue)?;
        if after_a_fix {
            snapshot.forget_reported_definitions();
        }
        let expected = args.shape.is_given().then_some(&topology);
        let audit = audit::audit(&snapshot, queue, expected);
        Ok((audit, snapshot.policies))
    };
    let began = Instant::now();
    let (mut audit, mut policies) = look(false)?;
    while audit.may_be_late && began.elapsed() < STATISTICS_PATIENCE {
        tokio::time::sleep(STATISTICS_POLL).await;
        (audit, policies) = look(false)?;
    }

    let mut applied = Vec::new();
    if args.fix {
        let may_have_deadlines = audit.may_have_deadlines;
        let (mut checked, mut if_not_renewed) = (Ok(()), Level::Warning);
        if !audit.shields.is_empty() || audit.is_out_of_step {
            fix(&audit, management, args.yes)?;
            applied = std::mem::take(&mut audit.shields);
            let ours: Vec<_> = applied.iter().map(|shield| &shield.policy).collect();
            let again = || management.apply_all_again();
            let found = recheck::until_undisturbed(&ours, policies, || look(true), again);
            (checked, if_not_renewed) = (found.map(|found| audit = found), Level::Danger);
        }
        // Even if the second look failed, since the deadlines are running.
        if may_have_deadlines {
            (audit.findings).extend(renew::run(broker, queue, if_not_renewed).await);
            audit.findings.sort_by_key(|finding| finding.level);
        }
        checked?;
    }
    Ok((audit, applied))
}

fn dangers_in(audit: &Audit) -> usize {
    let dangers = audit.findings.iter().filter(|it| it.level == Level::Danger);
    dangers.count()
}

fn verdict(queue: &str, dangers: usize, is_one_of_several: bool) -> String {
    let place = is_one_of_several.then(|| format!(" for {queue}"));
    let place = place.unwrap_or_default();
    words::safe(&match dangers {
        0 => format!("Found no danger to the messages of {queue}."),
        1 => format!("Found 1 danger{place}."),
        _ => format!("Found {dangers} dangers{place}."),
    })
}

fn fix(audit: &Audit, management: &Management, agreed: bool) -> Outcome {
    terminal::tell(console::strip_ansi_codes(&text(audit)).trim_end());
    if !agreed {
        terminal::confirm(&match audit.shields.len() {
            0 => "\nHave the broker apply its policies again?".into(),
            1 => "\nSet this policy?".into(),
            count => format!("\nSet these {count} policies?"),
        })?;
    }
    if audit.shields.is_empty() {
        management.apply_all_again()?;
        terminal::tell("The broker has applied its policies again.");
    }
    for Shield { policy, .. } in &audit.shields {
        management.set(policy)?;
        terminal::tell(words::safe(&format!("Set {policy}.")));
    }
    Ok(())
}

fn text(audit: &Audit) -> String {
    let paragraphs: String = audit.findings.iter().map(paragraph).collect();
    if audit.shields.is_empty() {
        return paragraphs;
    }
    format!("{paragraphs}{}\n\n", Shield::script(&audit.shields))
}

fn paragraph(finding: &Finding) -> String {
    let level = match finding.level {
        Level::Danger => style("danger").red(),
        Level::Warning => style("warning").yellow(),
        Level::Note => style("note"),
    };
    let [subject, problem, remedy] =
        [&finding.subject, &finding.problem, &finding.remedy].map(|text| words::safe(text));
    format!(
        "{}: {subject}: {problem}\n  remedy: {remedy}\n\n",
        level.bold()
    )
}
