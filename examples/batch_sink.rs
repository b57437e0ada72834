//! Writes readings to SQLite, a hundred to a transaction. A bad row is found and parked alone.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use dlx_retry::{Batch, Failure, Json, State, Worker, dead_letter};
use dlx_retry_examples::Stage;
use rusqlite::{Connection, ErrorCode::ConstraintViolation};

const QUEUE: &str = "dlx-readings";

#[derive(serde::Deserialize)]
struct Reading {
    id: u32,
    kelvin: f64,
}

#[dead_letter(batch = 100, linger = "200ms")]
async fn store(readings: Batch<Json<Reading>>, State(db): State<Db>) -> Result<()> {
    Ok(tokio::task::spawn_blocking(move || db.insert(&readings)).await??)
}

#[tokio::main]
async fn main() -> Result<()> {
    let (stage, folder) = (Stage::set().await?, tempfile::tempdir()?);
    let db = Db::open(Connection::open(folder.path().join("readings.db"))?)?;
    let consumer = store::on(QUEUE)
        .state(db.clone())
        .classify(|error: &rusqlite::Error| {
            let is_bad_row = error.sqlite_error_code() == Some(ConstraintViolation);
            is_bad_row.then(|| Failure::permanent("a bad row").kind("constraint"))
        });
    let script = async {
        // Reading 42 is impossible, and the first fifty are sent twice.
        for id in (0..250).chain(0..42).chain(43..50) {
            let kelvin = if id == 42 { -1 } else { 290 };
            (stage.publish(QUEUE, format!(r#"{{"id":{id},"kelvin":{kelvin}}}"#))).await?;
        }
        stage.show_parked(QUEUE).await?;
        while db.count()? < 249 {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        Ok(())
    };
    stage
        .run(Worker::new(&stage.url).consume(consumer), script)
        .await?;
    println!("\nThe table has {} rows.", db.count()?);
    Ok(())
}

// The business logic.

#[derive(Clone)]
struct Db(Arc<Mutex<Connection>>);

impl Db {
    fn open(connection: Connection) -> rusqlite::Result<Self> {
        connection.execute_batch(
            "CREATE TABLE readings (id INTEGER PRIMARY KEY, kelvin REAL CHECK (kelvin >= 0))",
        )?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Any reading may come again, so the insert is idempotent. `INSERT OR IGNORE` would be too,
    /// but it would also drop a bad row in silence.
    fn insert(&self, readings: &[Json<Reading>]) -> rusqlite::Result<()> {
        let mut connection = self.0.lock().unwrap();
        let transaction = connection.transaction()?;
        for reading in readings {
            let insert = "INSERT INTO readings VALUES (?1, ?2) ON CONFLICT (id) DO NOTHING";
            (transaction.prepare_cached(insert)?).execute((reading.id, reading.kelvin))?;
        }
        transaction.commit()?;
        println!("committed a batch of {}", readings.len());
        Ok(())
    }

    fn count(&self) -> rusqlite::Result<u32> {
        let connection = self.0.lock().unwrap();
        connection.query_row("SELECT count(*) FROM readings", (), |row| row.get(0))
    }
}
