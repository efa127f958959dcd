//! Trains a small network, with checkpoints over plain FFI. Kill it at any moment and run it again:
//! it ends with the weights of a run that was never interrupted.
//!
//!     STEPKEEP_LIB_DIR=... cargo run --release -- STEPS '{"dir": "runs/rust", "every_steps": 500}'

mod checkpoints;
mod ffi;
mod trainer;

use checkpoints::Checkpoints;
use trainer::Trainer;

fn main() -> Result<(), String> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, steps, settings] = &arguments[..] else {
        return Err("usage: train_rust STEPS SETTINGS-AS-JSON".into());
    };
    let steps: i64 = steps.parse().map_err(|error| format!("STEPS: {error}"))?;

    let mut checkpoints = Checkpoints::new(settings, Trainer::new())?;
    let mut step = checkpoints.on_train_begin()?;
    println!("starting after step {step}");
    while step < steps {
        step += 1;
        let loss = checkpoints.trainer().update(step);
        if step == 1 || step % 1000 == 0 {
            println!("step {step} loss {loss:.6}");
        }
        if checkpoints.on_step_end(step)? {
            break;
        }
    }
    checkpoints.on_train_end()?;

    println!("step {step} weights {:016x}", checkpoints.trainer().fingerprint());
    Ok(())
}
