//! `dlx check`

use console::style;
use serde_json::json;

use crate::audit::{self, Finding, Level};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::management::Management;
use crate::shape::Shape;
use crate::{terminal, words};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue
    queue: String,

    #[command(flatten)]
    shape: Shape,
}

pub(crate) fn run(args: &Args, broker: &Broker, json: bool) -> Outcome {
    let management = Management::new(broker)?.ok_or_else(|| {
        Code::Usage.because(
            "only the management API shows policies; add --management URL, such as \
             http://localhost:15672",
        )
    })?;
    let topology = args.shape.topology(&args.queue)?;
    let snapshot = management.snapshot(&args.queue)?;
    let findings = audit::audit(
        &snapshot,
        &args.queue,
        args.shape.is_given().then_some(&topology),
    );
    let dangers = findings
        .iter()
        .filter(|finding| finding.level == Level::Danger);
    let dangers = dangers.count();

    terminal::despite_closed_pipe(if json {
        terminal::print_json(
            &json!({ "queue": args.queue, "dangers": dangers, "findings": findings }),
        )
    } else {
        let verdict = match dangers {
            0 => format!("Found no danger to the messages of {}.", args.queue),
            1 => "Found 1 danger.".into(),
            _ => format!("Found {dangers} dangers."),
        };
        let paragraphs: String = findings.iter().map(paragraph).collect();
        terminal::print(paragraphs + &words::safe(&verdict))
    })?;
    match dangers {
        0 => Ok(()),
        _ => Err(Code::Danger.because("messages are in danger")),
    }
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
