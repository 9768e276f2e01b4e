from fastkernels import library

print(f"loaded the x86-64-v{library.built_for_level()} build")
print(f"0.5+0.5i escapes after {library.fractal_steps(0.5, 0.5, 100)} steps")
