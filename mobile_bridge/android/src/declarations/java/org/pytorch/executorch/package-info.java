/**
 * The few signatures of ExecuTorch's Android library that the bridge calls, for the build alone. They are never
 * run or packaged. The Maven profile {@code executorch} compiles against the real library instead.
 */
package org.pytorch.executorch;
