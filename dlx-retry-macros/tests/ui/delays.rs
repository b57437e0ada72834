use dlx_retry::dead_letter;

#[dead_letter(backoff = "5s, 30")]
async fn bare_number() -> Result<(), String> {
    Ok(())
}

#[dead_letter(backoff = "5M")]
async fn ambiguous() -> Result<(), String> {
    Ok(())
}

#[dead_letter(backoff = "0s")]
async fn zero() -> Result<(), String> {
    Ok(())
}

#[dead_letter(backoff = "5 weeks")]
async fn unknown_unit() -> Result<(), String> {
    Ok(())
}

#[dead_letter(backoff = "90d")]
async fn too_long() -> Result<(), String> {
    Ok(())
}

#[dead_letter(backoff = 5s)]
async fn unquoted() -> Result<(), String> {
    Ok(())
}

#[dead_letter(timeout = "30")]
async fn bad_timeout() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = 2, backoff = "5s,30s,5m")]
async fn too_many() -> Result<(), String> {
    Ok(())
}

#[dead_letter(jitter = 25)]
async fn bad_jitter() -> Result<(), String> {
    Ok(())
}

fn main() {
    let _ = bare_number::on("orders");
    let _ = ambiguous::on("orders");
    let _ = zero::on("orders");
    let _ = unknown_unit::on("orders");
    let _ = too_long::on("orders");
    let _ = unquoted::on("orders");
    let _ = bad_timeout::on("orders");
    let _ = too_many::on("orders");
    let _ = bad_jitter::on("orders");
}
