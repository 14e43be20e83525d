# The records of ../v1/messages.yaml that have secrets, as version 2 stores them.
keys:
  cameras: a sample cameras key, never used elsewhere
  outputs: a sample outputs key, never used elsewhere
  jobs: a sample jobs key, never used elsewhere
records:
  stream: !!binary |
    h6RraW5kpnN0cmVhbaF2AqRuYW1lrXNlY3VyaXR5L2RvY2upZnJvbV9zaXRlw6ZzZWFsZWTEnQHG
    lIDNyb6uUZPg6Aeyou/ZmhC7gVJI5sam2c6k3lcpHEBvVKZOwCxRhq1OBg6WJ5KQvpqipYVpqwqf
    C8vfPGNCTzLQJS5inA8qAh4ght+Gh7jySLBnwUt9wST9fDzP6uL/r5NPZRpMj1znPgqWJuPchMPD
    Hg1U63nNsnAmfMaCXk+nz79rDp9SGsRBchUJ706Uu1Sj3/zJuZcvfNOkc3BlY94AEqZzb3VyY2W5
    cnRzcDovL2NhbWVyYS5leGFtcGxlLy4uLqh1c2VybmFtZcCocGFzc3dvcmTAqXRyYW5zcG9ydKN1
    ZHCqdmVyaWZ5X3Rsc8KobWF4X3NpZGXNA8CmbW90aW9ugqtzZW5zaXRpdml0ecs/5mZmZmZmZqdy
    ZWNoZWNry0AkAAAAAAAApW1vZGVspnBlb3BsZaNmcHPLQBQAAAAAAACoZGVhZGxpbmXLP9AAAAAA
    AACoZGVsaXZlcnmkbGl2Zahwcmlvcml0eQqnbWluX2Zwc8tAAAAAAAAAAKV0cmFja8Olem9uZXOB
    pHJhbXCEpmxhYmVsc5GmcGVyc29upmFuY2hvcqZjZW50cmWmcG9pbnRzk5LLAAAAAAAAAADLAAAA
    AAAAAACSyz/wAAAAAAAAywAAAAAAAAAAkss/4AAAAAAAAMs/8AAAAAAAAKVkd2VsbMtAPgAAAAAA
    AKVsaW5lc4GkZ2F0ZYOmbGFiZWxzkKZhbmNob3KmYm90dG9tpnBvaW50c5KSywAAAAAAAAAAyz/g
    AAAAAAAAkss/8AAAAAAAAMs/4AAAAAAAAKhjbGFzc2lmeYKlbW9kZWykaGF0c6ZsYWJlbHORpnBl
    cnNvbqRsb29wwKtkcmF3bl96b25lc5GkcmFtcA==
  output: !!binary |
    iaRraW5kpm91dHB1dKF2AqRuYW1lrXNlY3VyaXR5L2hvbWWpZnJvbV9zaXRlw6ZzZWFsZWTEnQHh
    gANaH5Q7dmVHUXnh9X19pO8Jb1jTJ2U3c9SdFvhWHtM01IamjzD04XBOZI61onzjL+YN/B35yKFB
    WY8EQsGDrvw3UsXWlXWICFU3GaQevM4wSa6G7Pl+43bosdu2T441Ze+Os0yeWIV2wALXOsV29PRJ
    cb39IwaBjX4tc/Q6WpjoRw7WRns3EBlPT+/bOUDDDnQQxd1HbhhwWD6ncGF0dGVybqpzZWN1cml0
    eS8qpHNwZWOIo3VybLVtcXR0Oi8vc2VhbGVkLmludmFsaWSnc3RyZWFtc6EqpmV2ZW50c5KlZW50
    ZXKlZHdlbGykc2VuZKdyZXN1bHRzpnNlY3JldMCodXNlcm5hbWXAqHBhc3N3b3JkwKV0b3BpY6xz
    aXRlL2NhbWVyYXOscXVldWVfbnVtYmVywKdlYXJsaWVykA==
  job: !!binary |
    i6RraW5ko2pvYqF2AqRuYW1lomoxpnNlYWxlZMSdAarqr+8h5EMq8vX2xwWYCzZkzer+cjwi/ViZ
    u96UWWh5VJf0mhzfJ9v7GKNgXRcJVMSe1yEeaOetuVqDyYGL+xdB4DUc7wYw7Vkh7FUFpI+Rp1MU
    ko+o1t7tpk16md69M+g+07mDWmoLjioJsBFVoI1COHZLq2qV+VMjjpnvTd4cks6WL7PyN5YJ1OmB
    n4vqPv/NdSkpguXxkcgO66Z0ZW5hbnSjbGFipHVzZXKnbmlnaHRseaVsYWJlbKZ0dW5pbmeocHJp
    b3JpdHkFpHdvcmuIpHR5cGWpY29udGFpbmVypWltYWdlqXRyYWluZXI6Mqdjb21tYW5kkqV0cmFp
    bqYtLWZhc3SjZW52gKRncHVzAqlncHVfdHlwZXORpEExMDCkY3B1c8tAEAAAAAAAAKZtZW1vcnnO
    gAAAAKxzdWJtaXR0ZWRfYXTLQdlU/EAAAACpY2FuY2VsbGVkww==
