use dlx_retry::{Attempt, Batch, State, dead_letter};

type Rows = Batch<String>;

#[dead_letter(batch = 100)]
async fn no_batch(_row: String) -> Result<(), String> {
    Ok(())
}

#[dead_letter(linger = "1s")]
async fn no_arguments() -> Result<(), String> {
    Ok(())
}

#[dead_letter]
async fn one_message_beside_it(_: Rows, _: State<u8>, _attempt: Attempt) -> Result<(), String> {
    Ok(())
}

#[dead_letter]
async fn two_batches(_: Rows, _: Batch<Attempt>) -> Result<(), String> {
    Ok(())
}

#[dead_letter(batch = 0)]
async fn empty(_: Rows) -> Result<(), String> {
    Ok(())
}

#[dead_letter(linger = 200)]
async fn no_unit(_: Rows) -> Result<(), String> {
    Ok(())
}

#[dead_letter(linger = "1h")]
async fn too_long(_: Rows) -> Result<(), String> {
    Ok(())
}

fn main() {
    let _ = no_batch::on("rows");
    let _ = empty::route();
}
