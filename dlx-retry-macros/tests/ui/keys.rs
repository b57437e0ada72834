use dlx_retry::dead_letter;

#[dead_letter(retry = 3)]
async fn unknown() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = 3, retries = 4)]
async fn repeated() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries)]
async fn no_value() -> Result<(), String> {
    Ok(())
}

#[dead_letter(3)]
async fn no_key() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = 3 backoff = "5s")]
async fn no_comma() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = "3")]
async fn quoted_number() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = -1)]
async fn negative() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = RETRIES)]
async fn constant() -> Result<(), String> {
    Ok(())
}

#[dead_letter(crashes = 0)]
async fn no_crashes() -> Result<(), String> {
    Ok(())
}

fn main() {
    let _ = unknown::on("orders");
    let _ = repeated::on("orders");
    let _ = no_value::on("orders");
    let _ = no_key::on("orders");
    let _ = no_comma::on("orders");
    let _ = quoted_number::on("orders");
    let _ = negative::on("orders");
    let _ = constant::on("orders");
    let _ = no_crashes::on("orders");
}
